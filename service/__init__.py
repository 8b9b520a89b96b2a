"""The command line, the HTTP service and the processes behind it."""
