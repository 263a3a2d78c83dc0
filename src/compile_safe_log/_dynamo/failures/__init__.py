"""The step that goes wrong: run ahead of its tests, and if need be do it again in eager code."""
