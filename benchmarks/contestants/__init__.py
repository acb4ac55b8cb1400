"""The workload as each contestant does it: `async def run(url, tasks, slots)` gives the results.

The peers ask for plain text and do not stream, which is the cheapest way for them.
"""
