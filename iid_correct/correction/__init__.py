"""What serving needs: the operator, its hook, its monitor and its file format."""
