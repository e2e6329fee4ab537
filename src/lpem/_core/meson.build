modules = {
  '': ['cpu', 'stream', 'ldl'],
  'chain': ['smoothing', 'evaluator'],
  'general': ['callback', 'ensemble', 'stacked'],
  'linear': ['burg', 'filtering', 'lagged', 'poles', 'recursive', 'relocation'],
  'particles': ['filters'],
  'solve': ['objective', 'search'],
}
foreach folder, names : modules
  foreach name : names
    py.extension_module(
      name, folder / name + '.pyx',
      cython_args: cython_args, install: true, subdir: 'lpem/_core' / folder,
    )
  endforeach
endforeach

# The chain kernels are built once for each instruction set; dispatch.py picks one at run time.
# Their fixed-size code paths come from inlining with constant sizes, so inlining is forced,
# and loops of a constant length are unrolled whole.
unroll = cc.get_supported_arguments(
  '--param=max-completely-peeled-insns=8000', '--param=max-peel-branches=400',
)
isas = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  isas += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': ['-mavx2', '-mfma', '-mavx512f', '-mavx512vl', '-mavx512dq'],
  }
endif
foreach isa, flags : isas
  py.extension_module(
    isa, 'chain' / isa + '.pyx',
    c_args: flags + unroll + ['-DCYTHON_INLINE=inline __attribute__((always_inline))'],
    cython_args: cython_args, install: true, subdir: 'lpem/_core/chain',
  )
endforeach
