"""TCAV, RCAV, Network Dissection, and attribution of one prediction to concepts."""
