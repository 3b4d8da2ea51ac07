"""`grantgate demo`: a made-up wallet, and a client that meets the gate in front of it."""
