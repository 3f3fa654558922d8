"""Options and printing, one file a command. Heavy imports stay inside the commands."""
