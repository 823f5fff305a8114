"""The allocator service. Its public surface is its REST API and flags."""
