"""Corrected models in serving formats. Installed as `iid_correct.exporters`."""
