"""The verdict, the seal, and cleaning up afterwards."""
