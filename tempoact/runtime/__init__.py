"""The drivers that run the actors on real threads, processes and sockets."""
