version: 1
model: openai/gpt-5.4-mini
base_url: http://localhost:8000/v1
workspace: shop
config:
  max_replans: 1
worktrees:
  base: main
  protect: [tests/**, "*.lock"]
  setup: npm run generate
  share: [shop/node_modules]
  env: {NODE_ENV: test}
checks:
  - ruff check .
  - [mypy, src]
final_checks:
  - command: npm test
    cwd: shop/web
    timeout: 900
    network: true
    env: {PORT: 8080}
members:
  - id: coder
  - role: reviewer
