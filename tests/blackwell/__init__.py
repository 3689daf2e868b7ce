"""A functional model of Blackwell's tensor core instructions that runs on Hopper.

docs/blackwell.md says what it checks, and what it cannot show.
"""
