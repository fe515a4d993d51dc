"""Directions in activation space: their type, their scores, and the learners that find them."""
