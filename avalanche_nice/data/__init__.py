"""Reading, checking, splitting and scaling data: the files of users, and the data sets of the papers."""
