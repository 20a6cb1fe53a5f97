//! Looking for null in an array of handles, cheaply enough to do before every send.

#[inline(always)]
pub(crate) fn has_null(addresses: &[usize]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if let Some(last) = addresses.last_chunk()
        && is_x86_feature_detected!("avx2")
        // SAFETY: the CPU has AVX2.
        && !unsafe { any_low_half_is_zero(addresses, last) }
    {
        return false;
    }
    !addresses.is_empty() && search(addresses)
}

#[inline(never)]
fn search(addresses: &[usize]) -> bool {
    addresses.contains(&0)
}

/// One instruction for four handles. Hardly any but null has 32 low bits of zero.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn any_low_half_is_zero(addresses: &[usize], last: &[usize; 16]) -> bool {
    use std::arch::x86_64::*;

    let lower = |least, block: &[usize; 16]| {
        // SAFETY: the block is four vectors long.
        let load =
            |index| unsafe { _mm256_loadu_si256(block.as_ptr().cast::<__m256i>().add(index)) };
        (0..4).fold(least, |least, index| _mm256_min_epu32(least, load(index)))
    };
    // The last block may overlap the one before it.
    let (mut least, mut rest) = (lower(_mm256_set1_epi32(-1), last), addresses);
    while let Some((block, after @ [_, ..])) = rest.split_first_chunk() {
        (least, rest) = (lower(least, block), after);
    }
    _mm256_movemask_epi8(_mm256_cmpeq_epi32(least, _mm256_setzero_si256())) & 0x0f0f_0f0f != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_found_in_every_place_and_nothing_else_is() {
        for count in 0..70 {
            for handle in [0x40, 0x7f12_3456_7840, 0x7f00_0000_0000] {
                assert!(!has_null(&vec![handle; count]));
                for place in 0..count {
                    let mut handles = vec![handle; count];
                    handles[place] = 0;
                    assert!(has_null(&handles), "{place} of {count}");
                }
            }
        }
    }
}
