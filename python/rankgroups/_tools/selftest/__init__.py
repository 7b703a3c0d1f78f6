"""``rankgroups selftest``: proves an installation on the hosts and devices that it finds."""
