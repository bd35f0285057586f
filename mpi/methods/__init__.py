"""The tuning methods. Start at table.py."""
