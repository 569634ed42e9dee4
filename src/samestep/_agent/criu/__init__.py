"""`--transparent`: moves the process of a script that we know nothing about. docs/transparent.md says how."""
