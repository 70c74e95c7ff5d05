"""From a recipe to a job: each stage's model and schedule, checked before any work starts."""
