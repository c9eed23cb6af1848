"""Which of the program's files its actors get."""
