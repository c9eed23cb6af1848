"""What the master knows of jobs, members and users, and how it stores and lists that."""
