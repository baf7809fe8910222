"""The regression gate: accuracy, size and speed against a baseline. docs/ci.md gives its rules."""
