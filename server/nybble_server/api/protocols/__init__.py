"""The request and reply shapes of each API that the server speaks."""
