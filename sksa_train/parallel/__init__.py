"""Process groups, Megatron-Core layers, zigzag sharding and differentiable collectives."""
