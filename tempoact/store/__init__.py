"""Where named sessions are kept: SQLite or PostgreSQL, behind one implementation."""
