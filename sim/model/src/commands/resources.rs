//! Protection domains, memory regions, completion queues and their channels.

use super::{Call, Outcome, Refusal, pin_record};
use crate::capabilities::MAX_COMPLETIONS;
use crate::card::Card;
use crate::card::objects::{Channel, Domain};
use crate::completion::{CompletionQueue, MiniFormat, Notifier};
use crate::events::EventFile;
use crate::memory::Registration;
use ringport_sim_protocol::fault::Capability;

impl Card {
    pub(super) fn domain_at(&self, call: &Call<'_>, at: usize) -> Result<usize, Refusal> {
        call.handle(at, &self.domains, |domain| domain.context)
    }

    pub(super) fn cq_at(&self, call: &Call<'_>, at: usize) -> Result<usize, Refusal> {
        call.handle(at, &self.cqs, |cq| cq.context)
    }

    pub(super) fn create_domain(&mut self, call: &mut Call<'_>) -> Outcome {
        let handle = self.domains.insert(Domain { context: call.context }) as u32;
        call.reply.words(0, &[handle]);
        call.driver_reply.words(0, &[handle + 1]);
        Ok(())
    }

    pub(super) fn destroy_domain(&mut self, call: &mut Call<'_>) -> Outcome {
        let domain = self.domain_at(call, 0)?;
        if self.memory.registrations.values().any(|region| region.domain == domain)
            || self.receive_queues.values().any(|queue| queue.domain == domain)
            || self.queue_pairs.values().any(|pair| pair.domain == domain)
        {
            return Err(Refusal::busy(
                "a protection domain was freed before its memory regions and queues",
            ));
        }
        self.domains.remove(domain);
        Ok(())
    }

    pub(super) fn register_memory(&mut self, call: &mut Call<'_>) -> Outcome {
        const LOCAL_WRITE: u32 = 1;
        const REMOTE_WRITE_OR_ATOMIC: u32 = 1 << 1 | 1 << 3;
        const ON_DEMAND: u32 = 1 << 6;
        let (start, length, base, access) =
            (call.core.u64(0), call.core.u64(8), call.core.u64(16), call.core.u32(28));
        let (domain, writable) = (self.domain_at(call, 24)?, access & LOCAL_WRITE != 0);
        if access & ON_DEMAND != 0 {
            return Err(libc::EOPNOTSUPP.into());
        } else if length == 0
            || (start ^ base) & 0xfff != 0
            || (access & REMOTE_WRITE_OR_ATOMIC != 0 && !writable)
        {
            return Err(libc::EINVAL.into());
        }
        let region = self.pin(call, start, length as usize)?;
        let registration = Registration {
            context: call.context,
            domain,
            key: 0,
            base,
            region,
            writable,
            unmapped: false,
        };
        let (handle, key) = self.memory.register(registration);
        call.reply.words(0, &[handle as u32, key, key]);
        Ok(())
    }

    pub(super) fn deregister_memory(&mut self, call: &mut Call<'_>) -> Outcome {
        let handle = call.handle(0, &self.memory.registrations, |region| region.context)?;
        // The kernel does not refuse this, which is what makes it dangerous.
        self.check_unused(handle, "deregistered");
        self.memory.registrations.remove(handle);
        Ok(())
    }

    pub(super) fn create_channel(&mut self, call: &mut Call<'_>) -> Outcome {
        let file = EventFile::new()?;
        call.reply.words(0, &[file.reader as u32]);
        self.channels.insert(Channel { context: Some(call.context), file });
        Ok(())
    }

    pub(super) fn create_cq(&mut self, call: &mut Call<'_>) -> Outcome {
        const TIMESTAMPS: u32 = 1;
        const IGNORE_OVERRUN: u32 = 2;
        let (wanted, channel_fd, flags) =
            (call.core.u32(8), call.core.u32(16) as i32, call.core.u32(24));
        let entry_size = call.driver.u32(16) as usize;
        let channel =
            self.channels.handles_where(|channel| channel.file.reader == channel_fd).pop();
        if wanted >= MAX_COMPLETIONS
            || !matches!(entry_size, 64 | 128)
            || (channel_fd >= 0 && channel.is_none())
        {
            return Err(libc::EINVAL.into());
        } else if flags & TIMESTAMPS != 0 {
            self.require(call, Capability::Timestamp)?;
        }
        let size = (wanted + 1).next_power_of_two();
        let cq = CompletionQueue {
            context: call.context,
            port: call.port,
            user_handle: call.core.u64(0),
            mini_format: self.mini_format(call, entry_size)?,
            ring: self.pin(call, call.driver.u64(0), size as usize * entry_size)?,
            record: pin_record(call.driver.u64(8))?,
            number: self.next_number(),
            entry_size,
            ignores_overrun: self.log.lenient || flags & IGNORE_OVERRUN != 0,
            progress: Default::default(),
            notifier: Notifier::on(channel),
        };
        cq.clear_arm_record();
        call.driver_reply.words(0, &[cq.number]);
        call.reply.words(0, &[self.cqs.insert(cq) as u32, size - 1]).length(12, 16);
        Ok(())
    }

    fn mini_format(
        &self,
        call: &Call<'_>,
        entry_size: usize,
    ) -> Result<Option<MiniFormat>, Refusal> {
        if call.driver.u8(20) == 0 {
            return Ok(None);
        }
        self.require(call, Capability::Compression)?;
        match call.driver.u8(21) {
            _ if entry_size == 128 && !self.compresses_wide_entries() => {
                Err(libc::EOPNOTSUPP.into())
            }
            1 => Ok(Some(MiniFormat::Hash)),
            2 => Ok(Some(MiniFormat::Checksum)),
            4 => self
                .require(call, Capability::Striding)
                .map(|()| Some(MiniFormat::ChecksumAndStride)),
            _ => Err(libc::EINVAL.into()),
        }
    }

    pub(super) fn moderate_cq(&mut self, call: &mut Call<'_>) -> Outcome {
        let (cq, count, period) = (self.cq_at(call, 0)?, call.core.u16(8), call.core.u16(10));
        self.require(call, Capability::Moderation)?;
        if call.core.u32(4) != 1 || period > 0xfff {
            return Err(libc::EINVAL.into());
        }
        self.cqs[cq].notifier.moderation = (count.into(), u64::from(period) * 1000);
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, call: &mut Call<'_>) -> Outcome {
        let handle = self.cq_at(call, 0)?;
        if self.receive_queues.values().any(|queue| queue.cq == handle)
            || self.queue_pairs.values().any(|pair| pair.cqs.contains(&handle))
        {
            return Err(Refusal::busy(
                "a completion queue was destroyed before a queue that uses it",
            ));
        }
        let mut cq = self.cqs.remove(handle);
        cq.read_index(&mut self.log);
        // libibverbs now waits until the program has acknowledged every event that it read.
        let read = |posted: u32, file: Option<&EventFile>| {
            file.map_or(0, |file| posted.saturating_sub(file.withdraw(cq.user_handle)))
        };
        let channel = cq.notifier.channel.map(|channel| &self.channels[channel].file);
        call.reply.words(
            0,
            &[
                read(cq.notifier.posted, channel),
                read(cq.progress.async_events, self.contexts[call.context].events.as_ref()),
            ],
        );
        Ok(())
    }
}
