"""Teams that work in worktrees of a repository."""

from teamrunner import AgentTeam, GitWorktrees, TeamConfig, TeamRunner
from tests.support.agent_runs import agent_for
from tests.support.repositories import git
from tests.support.verified import own_file, runner_of


def isolated(repo, worker=own_file, *, protect=(), **options):
    return runner_of(worker, isolation=GitWorktrees(repo, protect=protect), **options)


def staffed(server, repo, *, workspace=True, **options):
    team, folder = AgentTeam("team", TeamConfig(max_rounds=1)), repo if workspace else None
    isolation = GitWorktrees(repo)
    runner = TeamRunner.with_agent(team, agent_for(server), folder, isolation=isolation, **options)
    runner.add_worker("worker")
    return runner


def subjects(repo, branch):
    return git(repo, "log", "--reverse", "--format=%s", f"main..{branch}").splitlines()
