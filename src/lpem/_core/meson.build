modules = [
  'cpu',
  'particles',
  'callback',
  'ensemble',
  'ldl',
  'stacked',
]
foreach name : modules
  py.extension_module(
    name, name + '.pyx',
    cython_args: cython_args, install: true, subdir: 'lpem/_core',
  )
endforeach
