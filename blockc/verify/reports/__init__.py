"""The report of `validate`: its verdict, the diagnosis of a failure, and its formats."""
