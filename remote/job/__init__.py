"""What runs under a job's own interpreter: the template, the keeper, and the actor with its call loop."""
