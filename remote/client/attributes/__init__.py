"""Expressions on an actor's attributes, such as `learner.history.append(1)`."""
