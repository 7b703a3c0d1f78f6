"""Groups that give up their communicators, and get new ones behind the same handles."""
