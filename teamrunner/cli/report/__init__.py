"""The page of a run, live or as a report. Python works out what happened, and a script draws it."""
