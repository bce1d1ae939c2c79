from support.steady_cuts import steady_cuts as steady_cuts
