//! Streams, events, errors, memory and copies.

use std::sync::mpsc;
use std::time::Duration;

use millstream::{Array, Error, Event, Feature, Pinned, Stream, Tensor, f16};

use super::{array, assert_refused, streams};

#[test]
fn streams_overlap_and_events_order_them() {
    for first in streams() {
        let (second, third) =
            (Stream::new(first.device()).unwrap(), Stream::new(first.device()).unwrap());
        let [x, y, z] = [1f32, 2.0, 3.0].map(|value| array(&first, &[value; 4]));
        let (gate, open) = Event::pending();
        let scaled = first.wait_for(&gate).scal(10.0, &x).unwrap().record();
        let follows = third.wait_for(&scaled).scal(2.0, &z).unwrap().record();
        second.scal(2.0, &y).unwrap().synchronize().unwrap();
        assert_eq!(y.to_vec().unwrap(), [4.0; 4]);
        assert!(!scaled.is_ready() && !follows.is_ready());

        // No event is needed for calls on one array to keep their order.
        second.axpy(1.0, &x, &y).unwrap();
        first.scal(0.0, &x).unwrap();
        drop(x);
        open.complete(Ok(()));
        second.synchronize_device().unwrap();
        assert!(scaled.is_ready() && follows.is_ready());
        assert_eq!((y.to_vec().unwrap(), z.to_vec().unwrap()), (vec![14.0; 4], vec![6.0; 4]));
    }
}

#[test]
fn callbacks_run_in_order_or_aside() {
    for stream in streams() {
        let (x, (log, entries), (release, released)) =
            (array(&stream, &[1f32]), mpsc::channel(), mpsc::channel());
        let aside = stream
            .then_in_background(move || {
                released.recv().map_err(|lost| Error::Callback(lost.to_string()))
            })
            .unwrap();
        let timer = stream.start_timer();
        for _ in 0..3 {
            let (log, copy) =
                (log.clone(), stream.scal(2.0, &x).unwrap().download(&x, [0f32]).unwrap());
            stream.then(move || {
                std::thread::sleep(Duration::from_millis(2));
                log.send(copy.wait()?[0]).map_err(|lost| Error::Callback(lost.to_string()))
            });
        }
        assert!(timer.stop().unwrap() >= Duration::from_millis(6));
        assert_eq!(entries.try_iter().collect::<Vec<_>>(), [2.0, 4.0, 8.0]);
        assert!(!aside.is_ready());
        release.send(()).unwrap();
        aside.wait().unwrap();

        let forked =
            stream.scal(2.0, &x).unwrap().fork(|substream| substream.scal(3.0, &x)).unwrap();
        forked.wait().unwrap();
        assert_eq!(x.to_vec().unwrap(), [48.0]);
        assert_refused(
            stream.then(move || x.to_vec().map(drop)).synchronize(),
            "cannot use arrays",
        );
    }
}

#[test]
fn an_error_sticks_skips_later_work_and_is_reported() {
    for stream in streams() {
        let (x, untouched, failure) =
            (array(&stream, &[1f32]), array(&stream, &[5f32]), Error::Callback("no".into()));
        let (own, (ran, runs)) = (failure.clone(), mpsc::channel());
        stream
            .then(move || Err(own))
            .axpy(1.0, &untouched, &x)
            .unwrap()
            .then(move || ran.send(()).map_err(|_| unreachable!()));
        assert_eq!(stream.synchronize(), Err(failure.clone()));
        assert_eq!(
            (x.to_vec(), untouched.to_vec(), runs.try_recv().ok()),
            (Err(failure), Ok(vec![5.0]), None)
        );
        stream.clear(&x).unwrap().axpy(1.0, &untouched, &x).unwrap().synchronize().unwrap();
        assert_eq!(x.to_vec().unwrap(), [5.0]);
    }
}

#[test]
fn threads_that_share_arrays_lose_no_call() {
    let stream = super::cpu();
    let (ones, total) = (array(&stream, &[1f32; 8]), array(&stream, &[0f32; 8]));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let own = Stream::new(stream.device()).unwrap();
                for done in 1..=60 {
                    own.axpy(1.0, &ones, &total).unwrap();
                    assert!(done % 3 > 0 || total.to_vec().unwrap()[0] >= done as f32);
                }
            });
        }
    });
    assert_eq!(total.to_vec().unwrap(), [180.0; 8]);
}

#[test]
fn copies_and_fills_reach_only_their_views() {
    for stream in streams() {
        let (bytes, words, halves) = (
            array(&stream, &[9u8; 7]),
            array(&stream, &[9u32; 6]),
            array(&stream, &[f16::ZERO; 6]),
        );
        stream.fill(&Tensor::strided(&bytes, &[(3, 2)]).offset(1), 0xab).unwrap();
        stream.fill(&Tensor::new(&words, &[2]).offset(4), 0x7fa0_0001).unwrap();
        stream
            .upload(&[1, 2, 3, 4], &Tensor::strided(&words, &[(2, -1), (2, 2)]).offset(1))
            .unwrap();
        stream
            .copy_tensor(
                &Tensor::new(&words, &[2, 2]).permute(&[1, 0]),
                &Tensor::new(&halves, &[2, 3]).slice(1, 1..3),
            )
            .unwrap();
        assert_eq!(bytes.to_vec().unwrap(), [9, 0xab, 9, 0xab, 9, 0xab, 9]);
        assert_eq!(words.to_vec().unwrap(), [3, 1, 4, 2, 0x7fa0_0001, 0x7fa0_0001]);
        assert_eq!(halves.to_vec().unwrap(), [0.0, 3.0, 4.0, 0.0, 1.0, 2.0].map(f16::from_f32));
    }
}

#[test]
fn pinned_and_unified_memory_hold_the_same_elements() {
    const LEN: usize = 600_000;
    for stream in streams() {
        let device = stream.device();
        let (mut pinned, x) =
            (Pinned::<u32>::zeros(device, LEN).unwrap(), Array::zeros(device, LEN).unwrap());
        pinned.iter_mut().zip(0..).for_each(|(element, position)| *element = position);
        let sent = stream.upload_from(pinned, &x).unwrap();
        let received = stream.download(&x, Pinned::zeros(device, LEN).unwrap()).unwrap();
        stream.clear(&x).unwrap().synchronize().unwrap();
        assert!(sent.wait().unwrap()[..] == received.wait().unwrap()[..]);

        let unified = Array::<f32>::unified(device, 3);
        assert_eq!(
            unified.is_ok(),
            device.info().details.features.contains(&Feature::UnifiedMemory)
        );
        if let Ok(mut unified) = unified {
            unified.map(|elements| elements[1] = 2.0).unwrap();
            stream.scal(3.0, &unified).unwrap();
            assert_eq!(unified.map(|elements| elements.to_vec()).unwrap(), [0.0, 6.0, 0.0]);
        }
        assert!(Array::<f64>::zeros(device, usize::MAX / 16).is_err());
        assert!(
            device.info().details.largest_buffer_bytes >= 4 * LEN
                && !device.info().details.api.is_empty()
        );
    }
}
