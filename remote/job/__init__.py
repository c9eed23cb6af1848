"""What runs under a job's own interpreter. The template forks a keeper for each job, and the keeper starts the job's
command or forks its actor. Start with `template.py`, and for an actor with `actor/main.py`.
"""
