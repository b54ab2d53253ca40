//! Copies strided host arrays into row-major order.

/// An axis of the source: its size, and the bytes between neighbours, which may be zero or negative.
pub type Axis = (usize, isize);

/// Whether elements of `width` bytes lie in row-major order with no gaps.
pub fn is_dense(axes: &[Axis], width: usize) -> bool {
    dense_tail(axes, width).0.is_empty()
}

/// The axes outside the longest dense run at the end, and the bytes in that run.
fn dense_tail(mut axes: &[Axis], mut run: usize) -> (&[Axis], usize) {
    while let [outer @ .., (size, stride)] = axes
        && (*size == 1 || *stride == run as isize)
    {
        (axes, run) = (outer, run * size);
    }
    (axes, run)
}

/// Fills `to`, which has room for exactly all the elements.
///
/// # Safety
/// Every element that `axes` reach from `from` must be readable, and outside `to`.
pub unsafe fn gather(from: *const u8, axes: &[Axis], width: usize, to: &mut [u8]) {
    if to.is_empty() {
        return;
    }
    let (outer, run) = dense_tail(axes, width);
    // SAFETY: the caller's promise. A constant length makes each copy a single move.
    unsafe {
        match run {
            1 => copy_runs(from, outer, to, &|from, to| to.copy_from_nonoverlapping(from, 1)),
            2 => copy_runs(from, outer, to, &|from, to| to.copy_from_nonoverlapping(from, 2)),
            4 => copy_runs(from, outer, to, &|from, to| to.copy_from_nonoverlapping(from, 4)),
            8 => copy_runs(from, outer, to, &|from, to| to.copy_from_nonoverlapping(from, 8)),
            _ => copy_runs(from, outer, to, &|from, to| to.copy_from_nonoverlapping(from, run)),
        }
    }
}

fn copy_runs(from: *const u8, axes: &[Axis], to: &mut [u8], copy: &impl Fn(*const u8, *mut u8)) {
    let Some((&(size, stride), inner)) = axes.split_first() else {
        return copy(from, to.as_mut_ptr());
    };
    for (index, part) in to.chunks_exact_mut(to.len() / size).enumerate() {
        let from = from.wrapping_offset(index as isize * stride);
        if inner.is_empty() {
            copy(from, part.as_mut_ptr())
        } else {
            copy_runs(from, inner, part, copy)
        }
    }
}
