from targets import IS_MAC

collect_ignore_glob = ["test_*.py"] if IS_MAC else []
