"""Peer set-up: from a mesh to groups of ranks that can reach each other's memory.

`group` has the public interface. `setup` takes every process through the same steps, agreeing on
each over `rendezvous`. `topology` decides, from what `machine` finds and `links` proves.
"""
