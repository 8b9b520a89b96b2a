"""A regular package, because deepstack-python installs one of this name that would win over a namespace package."""
