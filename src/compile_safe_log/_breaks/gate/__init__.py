"""Judge a report against a budget and a baseline, and tell a CI system of the verdict."""
