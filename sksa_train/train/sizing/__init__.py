"""What a recipe needs of a cluster, worked out without one."""
