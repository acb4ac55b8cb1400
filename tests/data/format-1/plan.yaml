version: 1
task_description: Write a guide to keeping bees
team_name: guides
reasoning: Facts first, then prose.
agents:
- id: finder
  role: Finds and checks facts
  system_prompt: |-
    You find facts.
    Give a source for each.
  tool_names: [search]
  capabilities: [research, fact checking]
  parameters:
    model: ollama/fast
    max_steps: 5
    concurrency: 2
- id: writer
  role: Writes prose
  system_prompt: You write plainly.
  tool_names: []
  capabilities: []
  parameters: {}
- id: editor
  role: Directs the work
  system_prompt: 'You lead: be brief.'
  tool_names: []
  capabilities: []
  parameters:
    is_lead: true
suggested_formation: hierarchical
dependencies:
  writer: [finder]
