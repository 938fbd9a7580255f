repairs: 1
max_not_accepted: 0.2
