"""The workloads as each contestant does them.

For W(N, C), `async def run(url, tasks, slots)` gives the results. The peers ask for plain text and
do not stream, which is the cheapest way for them.

For T(N), each `team_` module has `async def run(url, tasks)`, and reads its product's stream.
"""
