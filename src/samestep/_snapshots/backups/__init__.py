"""Snapshot stores across nodes: reading another node's, keeping backups there, and rebuilding a lost node's."""
