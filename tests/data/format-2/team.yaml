# The optional keys that 0.2.0 added to format 1.
version: 1
model: openai/main
base_url: http://127.0.0.1:9/v1
wire_format: chat
extra_headers: {x-team: guides}
extra_body: {seed: 7}
price: {input: 1, output: 2, per_search: 0.01}
effort: low
fallback: [ollama/spare]
web: false
network: true
in_place: false
protect: [tests/**]
workspace: .
config: {require: agreed, free_checks: false}
consensus: {candidates: 4, quorum: 3}
members:
  - {id: writer, effort: high}
  - {role: reviewer, command: cat}
