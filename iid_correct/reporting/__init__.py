"""Presentation of results: the HTML report, figures and text. Nothing here runs a model."""
