// Preloaded, this makes MKL take the paths that it takes on an Intel processor.
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
