"""The papers' data sets and users' own data, cut into class-incremental streams."""
