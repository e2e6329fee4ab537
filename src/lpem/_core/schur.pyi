from lpem.signals import Array

def complement(
    sums: Array, spread: Array, stiffness: Array, z: Array
) -> tuple[Array, Array, Array]: ...
