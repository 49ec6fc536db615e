"""The operator definition and the dispatcher."""
