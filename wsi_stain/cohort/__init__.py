"""Many slides, unattended, on one machine or several."""
