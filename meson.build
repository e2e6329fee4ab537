project(
  'lpem', 'c', 'cython',
  version: '0.3.0',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=c11'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

cython_args = [
  '-Xlanguage_level=3', '-Xwraparound=False', '-Xcdivision=True', '-Xinitializedcheck=False',
  '-Xboundscheck=' + (get_option('boundscheck') ? 'True' : 'False'),
]
add_project_arguments(
  cc.get_supported_arguments('-fno-math-errno', '-ffp-contract=fast', '-Wno-psabi'),
  language: 'c',
)

install_subdir(
  'src/lpem',
  install_dir: py.get_install_dir(),
  exclude_files: ['_core/meson.build'],
  install_tag: 'python-runtime',
)
subdir('src/lpem/_core')
