version: 1
name: guides
model: openai/main
base_url: http://127.0.0.1:9/v1
api_key_env: GUIDES_KEY
price: {input: 0.5, output: 2, cache_read: 0.1, cache_write: 0.6, per_call: 0.01}
models:
  fast: ollama/fast
  strong:
    model: anthropic/strong
    base_url: http://localhost:9
    api_key_env: STRONG_KEY
    price: {input: 3, output: 15}
workspace: .
agents: [agents]
permissions:
  deny: [read(.env)]
config:
  max_rounds: 2
  schedule: pipelined
  call_timeout: null
  synthesize: true
  max_tasks: 20
  max_replans: 2
budget:
  max_cost_usd: 1.50
  max_total_tokens: 200_000
  max_calls: 300
  max_seconds: 900
members:
- id: editor
  role: lead
- id: finder
  description: Finds and checks facts
  prompt: |
    You find facts.
    Give a source for each.
  tools: [read, grep]
  model: fast
  escalate_to: strong
  max_steps: 5
  concurrency: 2
  timeout: 60
- agent: writer
  depends_on: [finder]
  workspace: agents
  permissions:
    only: [write(docs/**)]
    ask: [bash]
- role: reviewer
