int sum_to(int last) { return last * (last + 1) / 2; }
